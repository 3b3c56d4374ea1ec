"""Documents: finding, reading, chunking, embedding and retrieving them. Internal to QCFuse."""
