"""An import or an export, from end to end."""
