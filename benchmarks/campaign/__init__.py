"""A seeded fault campaign: `python -m benchmarks.campaign`. docs/campaign.md describes it."""
