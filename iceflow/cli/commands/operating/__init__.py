"""The commands with which an operator changes a running application, or looks into its state."""
