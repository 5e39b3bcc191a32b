"""Tables: from files and data frames to columns, and from columns to numbers."""
