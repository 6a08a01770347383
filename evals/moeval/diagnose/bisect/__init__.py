"""The first commit at which a check fails, found in a worktree apart from the user's checkout."""
