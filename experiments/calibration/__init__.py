"""Do the 95% intervals and the forecasts hold, for every source and likelihood?"""
