"""What people read: results as text, commands to type next, and progress."""
