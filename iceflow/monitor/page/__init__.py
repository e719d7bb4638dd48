"""The live web page, and the SVG drawings of flowgraphs that the page and `iceflow graph` show."""
