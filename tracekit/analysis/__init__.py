"""What users do with a trace: summarise, predict, compare, watch and report."""
