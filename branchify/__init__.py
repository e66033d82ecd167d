from branchify.rewrite.transform import transform
from branchify.errors import BranchifyError
