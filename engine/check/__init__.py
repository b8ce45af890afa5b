"""Check this computer: proves on the user's own hardware that training is right, and says so in a report to share."""
