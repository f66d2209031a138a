package reduce

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti/tutti/internal/elem"
)

// eachSet runs f once with each instruction set of this processor.
func eachSet(t *testing.T, f func(t *testing.T)) {
	defer func(was instructionSet) { active = was }(active)
	for _, active = range supported() {
		t.Run(InstructionSet(), f)
	}
}

func TestInstructionSets(t *testing.T) {
	t.Logf("testing %v", supported())
	if got, want := InstructionSet(), supported()[0].String(); got != want {
		t.Errorf("using %s, want %s", got, want)
	}
}

// pack returns the bits of each value as an element of type t.
func pack(t elem.Type, values ...uint64) (b []byte) {
	for _, v := range values {
		b = binary.LittleEndian.AppendUint64(b, v)[:len(b)+t.Size()]
	}
	return b
}

// TestKnownResults pins the semantics to values worked out by hand, in a run that is long enough
// to pass through each loop of a kernel.
func TestKnownResults(t *testing.T) {
	const (
		one, negativeZero, inf = 0x3F80_0000, 0x8000_0000, 0x7F80_0000
		minus                  = math.MaxUint64 // minus-k is -(k+1)
	)
	cases := []struct {
		why  string
		spec Spec
		srcs []uint64
		want uint64
	}{
		{"left to right", Spec{Type: elem.Float32, Op: elem.Sum}, []uint64{0x4B80_0000, one, one}, 0x4B80_0000},
		{"lone -0", Spec{Type: elem.Float32, Op: elem.Sum}, []uint64{negativeZero}, negativeZero},
		{"lone NaN", Spec{Type: elem.Float32, Op: elem.Sum}, []uint64{0xFF80_0001}, elem.NaN32},
		{"lone NaN", Spec{Type: elem.Float64, Op: elem.Max}, []uint64{minus}, elem.NaN64},
		{"lone NaN", Spec{Type: elem.Float16, Op: elem.Min}, []uint64{0xFC01}, elem.NaN16},
		{"lone NaN", Spec{Type: elem.BFloat16, Op: elem.Prod}, []uint64{0xFFFF}, elem.NaNB16},
		{"lone NaN", Spec{Type: elem.Float8E5M2, Op: elem.Sum}, []uint64{0xFD}, elem.NaNFloat8},
		{"inf - inf", Spec{Type: elem.Float32, Op: elem.Sum}, []uint64{inf, inf | negativeZero}, elem.NaN32},
		{"NaN stays", Spec{Type: elem.Float32, Op: elem.Min}, []uint64{one, inf + 1, 0}, elem.NaN32},
		{"NaN stays", Spec{Type: elem.Float32, Op: elem.Max}, []uint64{inf + 1, inf}, elem.NaN32},
		{"-0 < +0", Spec{Type: elem.Float32, Op: elem.Min}, []uint64{0, negativeZero, 0}, negativeZero},
		{"-0 < +0", Spec{Type: elem.Float32, Op: elem.Max}, []uint64{negativeZero, 0, negativeZero}, 0},
		{"subnormals", Spec{Type: elem.Float32, Op: elem.Sum}, []uint64{1, 2}, 3},
		{"5/3 is no 5*(1/3)", Spec{Type: elem.Float32, Op: elem.Avg, Divide: 3}, []uint64{0x40A0_0000}, 0x3FD5_5555},
		{"256+1+1 rounds once", Spec{Type: elem.BFloat16, Op: elem.Sum}, []uint64{0x4380, 0x3F80, 0x3F80}, 0x4381},
		{"2048+1+1 rounds once", Spec{Type: elem.Float16, Op: elem.Sum}, []uint64{0x6800, 0x3C00, 0x3C00}, 0x6801},
		{"16+1+1 rounds once", Spec{Type: elem.Float8E4M3, Op: elem.Sum}, []uint64{0x58, 0x38, 0x38}, 0x59},
		{"no overflow on the way", Spec{Type: elem.Float16, Op: elem.Avg, Divide: 2}, []uint64{0x7BFF, 0x7BFF}, 0x7BFF},
		{"wraps", Spec{Type: elem.Int32, Op: elem.Prod}, []uint64{1 << 16, 1<<16 + 3}, 3 << 16},
		{"wrapped sum", Spec{Type: elem.Int8, Op: elem.Avg, Divide: 3}, []uint64{100, 100, 0}, minus - 17},
		{"toward zero", Spec{Type: elem.Int64, Op: elem.Avg, Divide: 2}, []uint64{minus - 6, 0}, minus - 2},
		{"large divisor", Spec{Type: elem.Int8, Op: elem.Avg, Divide: 128}, []uint64{0x80}, minus},
		{"large divisor", Spec{Type: elem.Uint8, Op: elem.Avg, Divide: 256}, []uint64{255}, 0},
		{"unsigned", Spec{Type: elem.Uint64, Op: elem.Max}, []uint64{1, minus}, minus},
		{"or", Spec{Type: elem.Bool, Op: elem.Sum}, []uint64{1, 1, 0}, 1},
		{"and", Spec{Type: elem.Bool, Op: elem.Prod}, []uint64{1, 0, 1}, 0},
		{"bits", Spec{Type: elem.Int16, Op: elem.Xor}, []uint64{0x0FF0, 0x00FF}, 0x0F0F},
	}
	eachSet(t, func(t *testing.T) {
		const n = 1024 + 32 + 1
		for _, c := range cases {
			var srcs []Source
			for _, v := range c.srcs {
				srcs = append(srcs, Source{Data: bytes.Repeat(pack(c.spec.Type, v), n)})
			}
			want := bytes.Repeat(pack(c.spec.Type, c.want), n)
			got := make([]byte, len(want))
			if Fold(c.spec, [][]byte{got}, srcs, n); !bytes.Equal(got, want) {
				t.Errorf("%s: %+v of %#x: %s", c.why, c.spec, c.srcs, difference(got, want))
			}
		}
	})
}

func difference(got, want []byte) string {
	at := 0
	for got[at] == want[at] {
		at++
	}
	from, to := at&^7, min(at&^7+8, len(got))
	return fmt.Sprintf("bytes %d to %d are % x, want % x", from, to, got[from:to], want[from:to])
}

func TestKernelsMatchReference(t *testing.T) {
	var lengths []int
	for n := range 300 {
		if n%23 == 0 {
			lengths = append(lengths, n, 1024+n*13)
		} else if !testing.Short() {
			lengths = append(lengths, n)
		}
	}
	eachSet(t, func(t *testing.T) {
		if active == plainGo {
			return // it is the reference
		}
		random := rand.New(rand.NewPCG(1, uint64(active)))
		for typ := elem.Int8; typ <= elem.LastType; typ++ {
			for op := elem.Sum; op <= elem.LastOp; op++ {
				if !op.Takes(typ) || typ > elem.Bool && op < elem.And {
					continue
				}
				for _, n := range lengths {
					newTrial(random, typ, op, n).check(t)
				}
				if !testing.Short() || op == elem.Sum {
					newTrial(random, typ, op, maxStep/typ.Size()+77).check(t) // takes several steps
				}
			}
		}
	})
}

// TestPairsMatchReference aims at the shortcut for float32 sums of two sources.
func TestPairsMatchReference(t *testing.T) {
	eachSet(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(2, 0))
		for n := 0; n < 400; {
			tr := newTrial(random, elem.Float32, elem.Sum, n/2+n%2*2000)
			if len(tr.srcs) != 2 || len(tr.dsts) > 2 || tr.spec.Stream {
				continue
			}
			tr.check(t)
			n++
		}
	})
}

// TestEveryByteQuotient covers the reciprocals by which the kernels divide bytes.
func TestEveryByteQuotient(t *testing.T) {
	src, got := make([]byte, 256), make([]byte, 256)
	for i := range src {
		src[i] = byte(i)
	}
	eachSet(t, func(t *testing.T) {
		for d := 1; d < 600; d++ {
			for _, typ := range []elem.Type{elem.Int8, elem.Uint8} {
				Fold(Spec{Type: typ, Op: elem.Avg, Divide: d}, [][]byte{got}, []Source{{Data: src}}, len(src))
				for x, q := range got {
					if typ == elem.Int8 {
						x = int(int8(x))
					}
					if q != byte(x/d) {
						t.Fatalf("%v: %d / %d = %#x", typ, x, d, q)
					}
				}
			}
		}
	})
}

// TestEveryRounding narrows each float32 that is at or next to a tie of a 16-bit float.
func TestEveryRounding(t *testing.T) {
	var values []uint32
	for high := range uint32(1 << 20) {
		if !testing.Short() || high%31 == 0 {
			values = append(values, high<<12-1, high<<12, high<<12+1)
		}
	}
	src, _ := binary.Append(nil, binary.LittleEndian, values)
	for _, typ := range []elem.Type{elem.Float16, elem.BFloat16} {
		spec, srcs := Spec{Type: typ, Op: elem.Sum}, []Source{{src, true}}
		got, want := make([]byte, len(src)/2), make([]byte, len(src)/2)
		foldGo(spec, [][]byte{want}, srcs, len(values))
		eachSet(t, func(t *testing.T) {
			clear(got)
			if Fold(spec, [][]byte{got}, srcs, len(values)); !bytes.Equal(got, want) {
				t.Errorf("%v: %s", typ, difference(got, want))
			}
		})
	}
}

func TestShortOperandsPanic(t *testing.T) {
	long, short := make([]byte, 400), make([]byte, 400)[:399]
	eachSet(t, func(t *testing.T) {
		for name, call := range map[string]func(){
			"source":      func() { Fold(Spec{Type: elem.Int32, Op: elem.Sum}, [][]byte{long}, []Source{{Data: short}}, 100) },
			"destination": func() { Fold(Spec{Type: elem.Int32, Op: elem.Sum}, [][]byte{short}, []Source{{Data: long}}, 100) },
			"pair": func() {
				Fold(Spec{Type: elem.Float32, Op: elem.Sum}, [][]byte{long}, []Source{{Data: long}, {Data: short}}, 100)
			},
			"no source":   func() { Fold(Spec{Type: elem.Int32, Op: elem.Sum}, [][]byte{long}, nil, 100) },
			"wide source": func() { Fold(Spec{Type: elem.Float16, Op: elem.Sum}, [][]byte{long}, []Source{{short, true}}, 100) },
			"wide result": func() {
				Fold(Spec{Type: elem.Float16, Op: elem.Sum, Wide: true}, [][]byte{short}, []Source{{Data: long}}, 100)
			},
			"copy": func() { Copy(short, long, false) },
		} {
			func() {
				defer func() {
					if recover() == nil {
						t.Errorf("%s: no panic", name)
					}
				}()
				call()
			}()
		}
	})
}

func TestNothingEscapes(t *testing.T) {
	eachSet(t, func(t *testing.T) {
		allocations := testing.AllocsPerRun(10, func() {
			var a, b [2048]byte
			Fold(Spec{Type: elem.BFloat16, Op: elem.Sum}, [][]byte{a[:]}, []Source{{Data: a[:]}, {Data: b[:]}}, 1024)
			Copy(a[:], b[:], true)
			Scale(elem.Float32, a[:], b[:], 2)
			Pause()
		})
		if allocations != 0 {
			t.Errorf("%v allocations", allocations)
		}
	})
}

func TestCopy(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	src := make([]byte, 2*maxStep+1000)
	random.Read(src)
	sizes := []int{8 << 10, 8<<10 + 1, 20_001, maxStep, 2*maxStep + 333}
	for size := 0; size < 6000; size += 37 {
		sizes = append(sizes, size)
	}
	eachSet(t, func(t *testing.T) {
		for i, size := range sizes {
			for _, stream := range []bool{false, true} {
				got := aligned(size + 512)
				want, at, from := slices.Clone(got), i%cacheLine, src[i%7:][:size]
				copy(want[at:], from)
				if Copy(got[at:], from, stream); !bytes.Equal(got, want) {
					t.Fatalf("%d bytes at %d, stream %v: %s", size, at, stream, difference(got, want))
				}
			}
		}
	})
}

func TestScale(t *testing.T) {
	eachSet(t, func(t *testing.T) {
		for _, c := range []struct {
			typ       elem.Type
			by        float64
			src, want uint64
		}{
			{elem.Float32, 0.5, 0x4040_0000, 0x3FC0_0000},
			{elem.Float64, -2, math.Float64bits(3), math.Float64bits(-6)},
			{elem.BFloat16, 1.0 / 3, 0x4040, 0x3F80},
			{elem.Float16, 0.25, 0x4400, 0x3C00},
			{elem.Float8E4M3, 2, 0x38, 0x40},
			{elem.Int8, -3, 100, 0xD4},
			{elem.Int16, 300, 300, 90000 % 65536},
			{elem.Uint32, 3, 7, 21},
			{elem.Uint64, 1 << 63, 3, 1 << 63},
		} {
			const n = 5001
			got, want := bytes.Repeat(pack(c.typ, c.src), n), bytes.Repeat(pack(c.typ, c.want), n)
			if Scale(c.typ, got, got, c.by); !bytes.Equal(got, want) {
				t.Errorf("%v times %g: %s", c.typ, c.by, difference(got, want))
			}
		}
	})
}
