"""What a report says: watches take notes during a run, and `sections` turns them into figures."""
