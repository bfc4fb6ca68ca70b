"""Claims, their hypothesis tests, the verdict decisions and the verdict text."""
