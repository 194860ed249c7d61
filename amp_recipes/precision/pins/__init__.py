"""Run some modules of a half-precision model in fp32."""
