"""Reading what other tools wrote, one format a module, behind `interface`."""
