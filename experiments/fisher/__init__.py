"""The figures of "Active Learning for Parameter Estimation in the Presence of Noise for Linear
Models", and what that paper lacks. Each script has a `main(run)`."""
