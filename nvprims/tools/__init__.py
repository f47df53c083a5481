"""What users inspect, check and extend the compiler with."""
