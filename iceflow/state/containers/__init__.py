"""The set, the list and the dict that actors keep their state in. `cells` has what the three share."""
