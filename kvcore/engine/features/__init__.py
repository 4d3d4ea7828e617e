"""What the scheduler does beyond its plain path. Each is a `kvcore.engine.feature.Feature`."""
