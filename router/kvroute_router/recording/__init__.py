"""`--record-trace`: live traffic as a session trace, with no text."""
