"""The bundled applications."""
