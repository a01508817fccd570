"""Everything between a public function and a back end: checks, planning and autograd."""
