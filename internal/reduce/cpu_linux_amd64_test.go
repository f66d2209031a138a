package reduce

import (
	"fmt"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
)

func TestTheProcessorIsRecognised(t *testing.T) {
	info, err := os.ReadFile("/proc/cpuinfo")
	if want := strings.Contains(string(info), "AuthenticAMD"); err != nil || isAMD() != want {
		t.Errorf("isAMD is %t, want %t; the error is %v", isAMD(), want, err)
	}
	if line := fmt.Sprintf("cpu family\t: %d\n", family()); !strings.Contains(string(info), line) {
		t.Errorf("the kernel does not say %q", line)
	}
}

// The other tests have only this processor's choice.
func TestSumsWithAndWithoutPrefetch(t *testing.T) {
	defer func(was int) { unfetched = was }(unfetched)
	const n = 50_001
	src := make([]float32, n)
	for i := range src {
		src[i] = float32(i)
	}
	operand := Source{Data: buffer.Of(src, elem.Float32).Bytes()}
	eachSet(t, func(t *testing.T) {
		for _, unfetched = range []int{0, math.MaxInt32} {
			for _, srcs := range [][]Source{{operand, operand}, {operand, operand, operand}} {
				dst := make([]byte, 4*n)
				Fold(Spec{Type: elem.Float32, Op: elem.Sum}, [][]byte{dst}, srcs, n)
				for i, got := range buffer.As[float32](dst) {
					if got != float32(i*len(srcs)) {
						t.Fatalf("with %d bytes unfetched, element %d of %d sources is %v", unfetched, i, len(srcs), got)
					}
				}
			}
		}
	})
}
