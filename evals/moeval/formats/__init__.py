"""What is stored, or passed between the parts."""
