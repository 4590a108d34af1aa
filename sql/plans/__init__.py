"""From a user's SQL to the checked addresses of a plan."""
