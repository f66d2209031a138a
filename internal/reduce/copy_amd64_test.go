package reduce

import "testing"

// TestCopy has only this processor's choice.
func TestCopyTheOtherWay(t *testing.T) {
	defer func(was bool) { fastStrings = was }(fastStrings)
	fastStrings = !fastStrings
	TestCopy(t)
}
