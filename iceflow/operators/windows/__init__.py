"""Time windows: the public kinds and their arithmetic (`shapes`), and the `actors` that keep them."""
