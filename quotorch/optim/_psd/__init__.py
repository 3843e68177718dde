"""`minimize_psd`: convex problems over positive semidefinite matrices, solved on a factor and certified."""
