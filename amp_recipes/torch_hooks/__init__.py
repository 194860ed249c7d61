"""Every use of torch's private API, and every change to the process that a guard makes."""
