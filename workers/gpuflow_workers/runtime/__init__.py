"""One rank's state between gangs, and how it runs a plan."""
