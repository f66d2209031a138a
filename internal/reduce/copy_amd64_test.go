package reduce

import "testing"

// TestCopy has only this processor's choice.
func TestCopyTheOtherWay(t *testing.T) {
	defer func(was bool) { byString = was }(byString)
	byString = !byString
	TestCopy(t)
}
