"""The documents' side: reading, chunking, embedding, cataloguing and searching. Fusion needs none of it."""
