"""The style sheets, the script and the icon of the live page."""
