"""Time windows: the public kinds (`shapes`), their arithmetic (`assigners`), and the `actors` that keep them."""
