"""What ships ready-made: device specs, reference networks and the trained predictor."""
