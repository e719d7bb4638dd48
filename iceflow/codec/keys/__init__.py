"""Keys: hashing them into key groups (`groups`), and deciding which values are equal (`comparison`, `equality`)."""
