"""The bundled topologies, as Mini-NDN files."""
