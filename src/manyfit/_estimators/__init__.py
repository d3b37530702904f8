"""One public function per file: validate, describe, run, wrap."""
