"""From a fusion, its arrays' layouts and a device to launches. A plan is plain data, and allocates nothing."""
