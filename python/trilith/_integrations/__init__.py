"""What joins trilith to other libraries."""
