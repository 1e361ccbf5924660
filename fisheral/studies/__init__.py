"""Whole campaigns, many times over: does a strategy deliver what it forecasts?"""
