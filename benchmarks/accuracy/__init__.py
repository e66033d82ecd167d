"""When does branching pay? Plain, branched and a deep ensemble of three, each made by `branchify.train`."""
