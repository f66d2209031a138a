// Package installtest holds the tests of what users get: they install tutti from a clone and from the files of
// make dist, and follow the README and the first pages of the manual to the letter.
package installtest
