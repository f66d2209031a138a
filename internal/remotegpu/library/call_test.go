package library

import (
	"bytes"
	"strings"
	"testing"
)

// sample returns a call of f in which every number is n, and nothing is NULL that need not be.
func sample(f *Function, n uint64) Call {
	c := Call{f, make([]Arg, len(f.Params))}
	for i := range c.Args {
		c.Args[i].Word = n
	}
	for i := range c.Args {
		switch p, count, _ := c.Param(i); {
		case p.List:
			c.Args[i].Items = make([]Arg, count)
		case p.Kind == In:
			c.Args[i].Data = make([]byte, count*p.Size)
		}
	}
	return c
}

func matmul(bias, alpha uint64) Call {
	set := sample(Find("cublasLtMatmulDescSetAttribute"), 8)
	set.Args[0], set.Args[2].Items[0].Word = Arg{}, bias
	c := sample(Find("cublasLtMatmul"), 256)
	c.Args[1] = Arg{Calls: []Call{sample(Find("cublasLtMatmulDescCreate"), 0), set}}
	c.Args[2] = Arg{Data: []byte{byte(alpha)}}
	return c
}

func samples() []Call {
	all := []Call{matmul(512, 1)}
	for _, f := range byName {
		all = append(all, sample(f, 8), sample(f, 15))
	}
	return all
}

func TestRequestsArriveWholeOrNotAtAll(t *testing.T) {
	for _, c := range samples() {
		b := c.Encode()
		if got, err := Decode(b); err != nil || !bytes.Equal(got.Encode(), b) {
			t.Errorf("%s has become %+v (%v)", c.Function.Name, got, err)
		}
		for n := range b {
			if _, err := Decode(b[:n]); err == nil {
				t.Errorf("%d of the %d bytes of %s were taken", n, len(b), c.Function.Name)
			}
		}
	}
}

func TestKeysTellOnlyAlignment(t *testing.T) {
	if matmul(512, 1).Key() != matmul(768, 2).Key() {
		t.Error("the key depends on a product's data")
	} else if matmul(512, 1).Key() == matmul(516, 1).Key() || matmul(512, 1).Key() == matmul(0, 1).Key() {
		t.Error("the key does not depend on the bias being there, and aligned")
	}
	a, b := sample(Find("cuTensorMapEncodeTiled"), 2), sample(Find("cuTensorMapEncodeTiled"), 2)
	if a.Args[3].Word, b.Args[3].Word = 512, 1024; a.Key() == b.Key() {
		t.Error("two tensors would get one map")
	}
}

func TestBadRequestsAreRefused(t *testing.T) {
	for want, spoil := range map[string]func(c *Call){
		"of 64 bytes is given 63": func(c *Call) { c.Args[12].Data = c.Args[12].Data[1:] },
		"does not build":          func(c *Call) { c.Args[1].Calls = c.Args[1].Calls[1:] },
		"a cublasLtMatrixLayout":  func(c *Call) { c.Args[4] = c.Args[1] },
		"a cublasHandle_t":        func(c *Call) { c.Args[0] = Arg{Calls: []Call{sample(Find("cublasDestroy_v2"), 0)}} },
		"support attribute 38":    func(c *Call) { c.Args[1].Calls[1].Args[1].Word = matmulEmulation },
		"does not have 4 bytes":   func(c *Call) { c.Args[1].Calls[1].Args[3].Word = 4 },
		"does not know":           func(c *Call) { c.Function = &Function{Name: "system", Params: c.Function.Params} },
		"the limit is":            func(c *Call) { *c = sample(Find("cublasLtMatmulAlgoGetHeuristic"), 1<<30) },
	} {
		c := matmul(512, 1)
		spoil(&c)
		if _, err := Decode(c.Encode()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	c := sample(Find("cudnnGetProperty"), 1)
	for _, out := range [][][]byte{{nil, make([]byte, 5)}, {{1}}, {nil, nil, nil}} {
		if _, err := c.DecodeReply(Reply{Out: out}.Encode()); err == nil {
			t.Errorf("the reply %v would be written to the program's memory", out)
		}
	}
}

func FuzzRequests(f *testing.F) {
	for _, c := range samples() {
		f.Add(c.Encode())
	}
	f.Fuzz(func(t *testing.T, request []byte) {
		c, err := Decode(request)
		if err != nil {
			return
		}
		for i, a := range c.Args {
			p, count, err := c.Param(i)
			if err != nil || a.Word != 0 && (p.List && len(a.Items) != count || p.Kind == In && len(a.Data) != count*p.Size) {
				t.Errorf("argument %d of %s is %+v (%v)", i+1, c.Function.Name, a, err)
			}
		}
		if again, err := Decode(c.Encode()); err != nil || again.Key() != c.Key() {
			t.Errorf("%+v has become %+v (%v)", c, again, err)
		}
	})
}
