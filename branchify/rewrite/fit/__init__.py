"""`init="fit"`: solve the branches' weights so that they predict what the source does."""
