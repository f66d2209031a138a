package shared

import (
	"bytes"
	"math"
	"strings"
	"testing"
)

func alloc(t *testing.T, size int) []byte {
	mem, err := Alloc(size)
	if err != nil {
		t.Fatal(err)
	}
	return mem
}

func TestFindAndFree(t *testing.T) {
	for _, size := range []int{1, 5000, 5 << 20} {
		mem, other := alloc(t, size), alloc(t, 100)
		if len(mem) != size || cap(mem) != size || bytes.Count(mem, []byte{0}) != size {
			t.Errorf("Alloc(%d) returned %d bytes, or did not zero them", size, len(mem))
		}
		s := Find(mem)
		if s == nil || Find(mem[size-1:]) != s || s.Offset(mem[size-1:]) != size-1 || Find(other) == s || Find(make([]byte, 1)) != nil {
			t.Errorf("Find does not tell %d bytes from other memory", size)
		}
		held := Hold(mem[size/2:])
		if err := Free(mem); err == nil || !strings.Contains(err.Error(), "still using") {
			t.Errorf("freeing held memory gave the error %v", err)
		}
		held.Release()
		if err := Free(other[1:]); err == nil || !strings.Contains(err.Error(), "99 of the 100") {
			t.Errorf("freeing a part gave the error %v", err)
		}
		if Free(mem) != nil || Free(other) != nil || Free(mem) == nil || Hold(mem) != nil {
			t.Errorf("%d bytes could not be freed exactly once", size)
		}
	}
	if _, err := Alloc(math.MaxInt / 2); err == nil {
		t.Error("Alloc gave more memory than there is")
	}
}
