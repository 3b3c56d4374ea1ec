"""What replicas share through Redis or Valkey. docs/replicas.md gives the keys."""
