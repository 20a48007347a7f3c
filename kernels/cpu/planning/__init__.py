"""What is decided before any code is written: legal forms, layouts, the schedule and the arena."""
