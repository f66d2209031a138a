package fault

import "reflect"

// As lets errors.As find e as a *tutti.PeerError.
func (e *PeerError) As(target any) bool { return convert(e, target) }

// As lets errors.As find e as a *tutti.MismatchError.
func (e *MismatchError) As(target any) bool { return convert(e, target) }

// convert stores err in *target if that has a type with the same fields. The public errors are such types,
// which this package cannot name, since it lies below them.
func convert(err error, target any) bool {
	from, to := reflect.ValueOf(err), reflect.ValueOf(target).Elem()
	if !from.CanConvert(to.Type()) {
		return false
	}
	to.Set(from.Convert(to.Type()))
	return true
}
