"""Matrix products: the statements that compute them, and the tile that MetaSchedule schedules."""
