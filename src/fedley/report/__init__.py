"""Tables, figures and pages, made from run and study folders alone."""
