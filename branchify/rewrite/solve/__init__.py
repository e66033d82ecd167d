"""Phase 3: choose integer widths and groups that meet the budgets. No tensor is touched."""
