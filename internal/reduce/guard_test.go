//go:build unix

package reduce

import (
	"bytes"
	"os"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/elem"
)

// TestNothingIsReadOutside puts operands next to pages that fault, since guard bytes show only writes.
func TestNothingIsReadOutside(t *testing.T) {
	page := os.Getpagesize()
	mapping, err := unix.Mmap(-1, 0, 3*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Munmap(mapping)
	zeros := mapping[page : 2*page]
	if err := unix.Mprotect(zeros, unix.PROT_READ); err != nil {
		t.Fatal(err)
	}
	eachSet(t, func(t *testing.T) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		for typ := elem.Int8; typ <= elem.Float64; typ++ {
			for n := 1; n <= 512; n += 1 + n/32 {
				for _, wide := range []bool{false, true} {
					spec := Spec{Type: typ, Op: elem.Sum}
					size := n * spec.stored(wide).Size()
					got := bytes.Repeat([]byte{1}, n*typ.Size())
					Fold(spec, [][]byte{got}, []Source{{zeros[page-size:], wide}, {zeros[:size], wide}}, n)
					Fold(spec, [][]byte{got}, []Source{{zeros[:size], wide}, {zeros[page-size:], wide}}, n)
					Copy(make([]byte, size), zeros[page-size:], wide)
					if !bytes.Equal(got, zeros[:len(got)]) {
						t.Fatalf("%d zeros of %v add up to % x", n, typ, got)
					}
				}
			}
		}
	})
}
