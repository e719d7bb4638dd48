"""Reading text into Arrow columns of given types. Only a source that has `types` imports these modules."""
