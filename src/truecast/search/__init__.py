"""The loops: capture, lower, check, repair, diagnose; candidates to the winner."""
